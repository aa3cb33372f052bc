-- The shop's tables, and a procedure that stands in for its customers. Run it in an empty database.

create table users (
    id int primary key,
    email varchar(100) not null,
    region varchar(20) not null
);

create table products (
    id int primary key,
    category varchar(20) not null,
    price decimal(10,2) not null
);

create table orders (
    id bigint auto_increment primary key,
    user_id int not null,
    product_id int not null,
    amount decimal(12,2) not null,
    status enum('placed', 'paid', 'cancelled') not null default 'placed',
    created_at timestamp(3) not null default current_timestamp(3)
);

insert into products
with recursive numbers (n) as (select 0 union all select n + 1 from numbers where n < 999)
select n, elt(1 + n % 5, 'books', 'food', 'games', 'garden', 'tools'), 1 + n * 37 % 20000 / 100
from numbers;

insert into users
select a.id * 1000 + b.id, concat('user', a.id * 1000 + b.id, '@example.com'),
    elt(1 + b.id % 4, 'north', 'east', 'south', 'west')
from products a, products b
where a.id < 100;

-- Places up to 1,000 orders. A few users place a thousand times as many as the rest.
create procedure place_orders(wanted int)
insert into orders (user_id, product_id, amount)
select floor(100000 * pow(rand(), 4)), id, price * (1 + floor(rand() * 3))
from products
order by rand()
limit wanted;
