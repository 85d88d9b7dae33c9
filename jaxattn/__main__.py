from jaxattn.tools.cli import app

app(prog_name="jaxattn")
