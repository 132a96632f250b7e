# After rlvr-mbpp: the recipe as it is, on both cores.
threads: 2
