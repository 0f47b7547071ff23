"""How tokens are chosen: the canvas, the schemes and their decoders. No request, no Flask, no kernels."""
