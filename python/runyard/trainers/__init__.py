"""Keeps the state of Lightning's and Transformers' trainers, with no edit to a script."""
