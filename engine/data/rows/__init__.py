"""Finds the roles of a file's columns, and reads each row by them."""
