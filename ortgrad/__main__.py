from ortgrad.cli import app

app(prog_name="ortgrad")
