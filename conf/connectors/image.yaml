# The image entry of a Dict, channels first.
select: {keep: image}
transpose: {axes: [2, 0, 1]}
