"""How a launch is described, compiled, and run on a GPU or under the interpreter."""
