subdir('unit')
subdir('vm')
subdir('fuzz')
