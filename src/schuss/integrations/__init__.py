"""Integrations with training frameworks. A framework is imported only with its own module."""
