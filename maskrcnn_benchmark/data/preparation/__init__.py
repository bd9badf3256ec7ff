"""Fetch public data sets, and lay them out where the shipped configs look for them."""
