source: facebook/detr-resnet-50
