"""`layoutopt.profile`: what a real runtime executes for a model, and where its time goes."""
