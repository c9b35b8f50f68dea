source: chain.py:predict
uses: [detector, classifier]
default: true
