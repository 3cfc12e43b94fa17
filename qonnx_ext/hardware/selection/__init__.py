"""From the operators of a lowered graph to hardware layers, or to the reasons why there are none."""
