"""The only code that imports ComfyUI. A node translates its inputs and calls the core."""
