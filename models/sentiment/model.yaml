source: distilbert/distilbert-base-uncased-finetuned-sst-2-english
task: text-classification
default: true
optional: true
