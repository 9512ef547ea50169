"""Compiles, ahead of any call, all that given ranges of sizes and ints can reach.

A key's guard is exactly the set of calls that its plan serves. So a solver picks a point of the
ranges that no known guard covers, that point is concretized, and so on until there is none. Sizes,
guards and tuning facts are all `Expr`s here, whose inputs are the ranges.

ranges      what the user writes in place of inputs
holders     the objects that hold them
arguments   where a call holds them
inputs      a fusion's inputs and outputs, over the ranges
formulas    an `Expr` for z3
floats      the same for a range of floats
space       the points of the ranges, and the search for one that is not covered
routes      the protocol: which fusions a call runs, and which other calls run the same
defined     that protocol for a `FusionDefinition`
traced      for a `jit` function
compiled    for a `torch.compile` model
symbols     the symbols of that model's traces, over the ranges
survey      the keys that the routes reach
variants    the kernel variants that the keys reach
steps       `warm_up`, from its arguments to the linked plans
"""
