command: [train.py]
