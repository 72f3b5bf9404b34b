subdir('unit')
subdir('vm')
