# yaml-language-server: $schema=../schemas/tests.schema.json
version: 1

tables:
  sales.customers:
    columns: {id: long, email: string, phone: string}
    rows:
      - {id: 1, email: one@example.com, phone: 555-0101}
      - {id: 2}
  sales.orders:
    columns: {id: long, region: string, total: "decimal(10, 2)"}
    rows:
      - {id: 1, region: north, total: 10.50}
      - {id: 2, region: south, total: 99}
  sales.archive_2020:
    columns: {id: long}
  gov.entitlements:
    columns: {user_name: string, region: string}
    rows:
      - {user_name: analyst, region: north}
      - {user_name: acme, region: south}
  hr.staff:
    columns: {id: long, born: date, starts: date, salary: long}
    rows:
      - {id: 1, born: 1990-05-17, starts: 2020-01-06, salary: 50000}
      - {id: 2, born: 1985-11-02, starts: 2030-03-01, salary: 60000}
  hr.reviews:
    columns: {id: long}

cases:
  - name: analysts see pseudonyms and the last digits
    caller: {user: analyst, roles: [ANALYST]}
    table: sales.customers
    expect:
      verdict: restricted
      rows:
        - {id: 1, email: 6cff8007a4098ded3b7049d6e793b7e3e3476a17878f4291b9f6a6a0985e24e0, phone: nnn-0101}
        - {id: 2, email: null, phone: null}

  - name: analysts see only the regions they are entitled to
    caller: {user: analyst, roles: [ANALYST]}
    table: sales.orders
    expect:
      rows: [{id: 1, region: north, total: 10.50}]

  - name: with no entitlement there are no orders
    caller: {user: newcomer, roles: [ANALYST]}
    table: sales.orders
    expect: {rows: []}

  - name: the nightly load can write
    caller: {user: nightly_load}
    table: sales.customers
    expect: {verdict: exempt, can_write: true}

  - name: a hire shows from the first day, without the salary
    caller: {user: analyst, roles: [ANALYST]}
    table: hr.staff
    date: 2020-01-06
    expect:
      policies: [announced_hires, no_salary]
      rows: [{id: 1, born: 1990-05-17, starts: 2020-01-06}]

  - name: the archive is closed to the nightly load too
    caller: {user: nightly_load}
    table: sales.archive_2020
    expect: {verdict: denied, policies: [frozen_archive], can_write: false}

  - name: reviews need the marking
    caller: {user: analyst, roles: [ANALYST]}
    table: hr.reviews
    expect: {verdict: denied, policies: [confidential]}

  - name: the partner reads its own region
    caller: {user: acme, listing: partner}
    table: sales.orders
    expect:
      can_write: false
      rows: [{id: 2, region: south, total: 99}]
