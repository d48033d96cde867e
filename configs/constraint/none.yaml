# No declared range.
name: none
