source: microsoft/resnet-50
task: image-classification
optional: true
