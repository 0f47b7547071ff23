#!/usr/bin/env bash
# Gives each library that the page ships, and its copy, to a command: cp or cmp.
set -euo pipefail
static=lfm2_diffusion/static
"$1" node_modules/streaming-markdown/smd.min.js $static/vendor/smd.js
"$1" node_modules/streaming-markdown/license $static/vendor/smd.LICENSE
"$1" node_modules/lz-string/libs/lz-string.min.js $static/vendor/lz-string.js
"$1" node_modules/lz-string/LICENSE $static/vendor/lz-string.LICENSE
"$1" node_modules/gifenc/dist/gifenc.esm.js $static/sharing/export/gifenc.js
"$1" node_modules/gifenc/LICENSE.md $static/sharing/export/gifenc.LICENSE
