"""Schedules, which decide how deep each answer drafts in its next round.

Some stretches of text are easy to guess and others are not, so one depth does not suit a whole
answer. A schedule watches how its answer's drafts fare, and sets two limits for the next round: the
number of levels, and a probability under which a draft gets no children. `tree/scheduled.py`
applies those limits to any tree policy.
"""
