"""Lowers a parameter group and a weight's metadata to the program that updates the weight."""
