# After rlvr-mbpp: as many tasks, all of them induction, deduction or abduction.
data:
  tasks: {solve: 0, induction: 16, deduction: 34, abduction: 34}
