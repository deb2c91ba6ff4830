# DrQ-v2: dmc_pixels with a random shift of up to 4 pixels in training. Needs the extra dmc.
defaults:
  - dmc_pixels

filters:
  shift: {pad: 4}
