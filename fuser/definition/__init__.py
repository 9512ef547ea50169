"""The standalone API. Pickled definitions name `fuser.definition.fusion`, so that path stays."""
