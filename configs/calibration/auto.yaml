# The region that suits the method.
name: auto
