"""The CPU back end: explicit vector code, compiled by LLVM and run on torch's threads."""
