# The union of ellipsoids that method=sls learns.
name: SLSConformal
