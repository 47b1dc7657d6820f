"""Whole models: choosing the library that loads one, the models that a method consults, and exports."""
