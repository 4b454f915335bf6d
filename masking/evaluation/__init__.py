"""`evaluate`: what a model does with a set of cases, under the mask and without it."""
