"""The CPU's schedules, each of which emits the loop nest for one kind of kernel."""
