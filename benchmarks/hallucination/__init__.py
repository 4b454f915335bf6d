"""Does masking tools hallucinate less, and choose as well, as removing them?"""
