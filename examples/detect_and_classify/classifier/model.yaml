source: microsoft/resnet-50
