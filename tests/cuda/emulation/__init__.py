"""A GPU made of g++ and NumPy. The product's code runs on it unchanged, and it is stricter than a real one."""
