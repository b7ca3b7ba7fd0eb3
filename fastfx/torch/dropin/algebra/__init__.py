"""sympy, as the ShapeEnv and Inductor use it: integer expressions of sizes and indices."""
