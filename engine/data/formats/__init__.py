"""Reads the rows of JSON, JSONL and CSV files, and of image folders."""
