"""Previews and grids: what to render, and where it is kept. ComfyUI does the rendering."""
