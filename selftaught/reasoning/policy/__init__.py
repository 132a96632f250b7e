"""A language model as a policy: sampling, advantages and the objective."""
