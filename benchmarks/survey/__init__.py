"""Times each feature through each interface, beside what a user would otherwise call."""
