openapi: 3.1.0
info: {title: Parts supplier, version: "1"}
servers:
  - url: /v1
paths:
  /parts:
    get:
      operationId: listParts
      summary: List the parts that can be ordered.
      tags: [parts]
      parameters:
        - {name: q, in: query, description: A word of the part's name., schema: {type: string}}
  /parts/{sku}:
    get:
      operationId: getPart
      summary: Get a part and its price.
      tags: [parts]
      parameters:
        - {name: sku, in: path, required: true, schema: {type: string}}
  /orders:
    post:
      operationId: createOrder
      summary: Order a part.
      tags: [orders]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                sku: {type: string}
                quantity: {type: integer, minimum: 1}
              required: [sku, quantity]
  /orders/{id}:
    delete:
      operationId: cancelOrder
      summary: Cancel an order.
      tags: [orders]
      parameters:
        - {name: id, in: path, required: true, schema: {type: integer}}
        - {name: reason, in: query, schema: {type: string}}
  /orders/import:
    # Toolcrib cannot build XML, so this shows a hidden operation.
    post:
      operationId: importOrders
      summary: Place many orders at once.
      tags: [orders]
      requestBody:
        required: true
        content:
          application/xml:
            schema: {type: object}
