"""The host's program: what happens to the data before and behind the hardware.

program     the parent model as steps in numpy or onnxruntime, by recipes and quantizer_recipes
routes      the printed recipes: the steps between each of the driver's ports and a tensor
files       host.py, and the files that it reads
check       runs host.py around the hardware's layers
"""
