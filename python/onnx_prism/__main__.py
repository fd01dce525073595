"""`python -m onnx_prism` is `onnx-prism`."""

import sys

from onnx_prism.cli.main import main

sys.exit(main())
