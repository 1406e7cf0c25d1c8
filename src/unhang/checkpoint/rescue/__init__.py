"""`rescue=True`: when the job fails, a surviving replica saves its last completed step.

    each step     recording ──> ring, in shared memory   what is the rank's own, such as its loader
    at a failure  weights, from the survivor ─┐
                  every rank's ring ─> joining ┴─> assembly ─> an ordinary checkpoint

On several nodes the survivor leaves its weights in the folder, and the next load does the rest.
"""
