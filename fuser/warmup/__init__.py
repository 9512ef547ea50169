"""Compiles, ahead of any call, all that given ranges of sizes and ints can reach.

A key's guard is exactly the set of calls that its plan serves. So a solver picks a point of the
ranges that no known guard covers, that point is concretized, and so on until there is none.

ranges      what the user writes in place of inputs
arguments   where a call holds them
inputs      a call's inputs at one point of the ranges
quantities  numbers as formulas over the ranges
space       the solver
regions     a concretization's guard and tuning facts, as formulas
survey      the keys and variants of some fusions, and their compilation
subjects    `warm_up`'s steps, for each kind of subject
traced      from a `jit` function to its fusions
compiled    from a `torch.compile` model to its fusions
symbols     Dynamo's expressions, as formulas
"""
