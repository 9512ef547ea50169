"""`fuser.jit`: traces plain PyTorch code into a `FusionDefinition`, with no Dynamo."""
