"""Print the lines that match, in order: python grep.py PATTERN INPUT"""

import re
import sys

import cmr

pattern = re.compile(sys.argv[1])
matches = cmr.read_text(sys.argv[2]).filter(pattern.search)

for path, line in matches.map(lambda line: (cmr.current_file(), line)).collect():
    print(f"{path}:{line}")
