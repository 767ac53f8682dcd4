"""The logical plan: immutable nodes, their properties, and pure rules over them."""
