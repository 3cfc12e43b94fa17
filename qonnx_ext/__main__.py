import sys

from qonnx_ext.cli import main

sys.exit(main())
