"""The benchmark: its workloads, contenders and reports."""
