"""Matrix products and attention, as kernels that multiply tiles with `tl.dot`.

family       which variant a call needs, and that variant's source
tilings      each variant's tile
precision    the type in which each product multiplies
tiles        the statements that both kinds of kernel use
products     a kernel of products and their epilogue
attention    a kernel of attention, with `softmax` for one pass and `skipping` for hidden keys
"""
