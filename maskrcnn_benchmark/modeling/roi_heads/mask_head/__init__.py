"""The head that draws a mask inside each box."""
