"""A plan to look at: what a program runs and sends, and a page that draws it."""
